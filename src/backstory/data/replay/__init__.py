"""The sequence replay that DQN, R2D2 and ACER learn from."""
