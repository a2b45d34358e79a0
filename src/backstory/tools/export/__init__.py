"""Writes a policy as one ONNX file."""

from backstory.tools.export.writing import export

__all__ = ["export"]
