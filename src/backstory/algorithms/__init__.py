"""One learner an algorithm."""
