"""The type of a setting that holds a space."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from backstory.settings.values import Keywords

SpaceChoice = Annotated[Keywords | None, BeforeValidator(lambda value: value)]
