"""Run transformers' ``generate`` on `Decoder` and `BeamSearch`."""

try:
    from ._decode import decode
    from ._enable import disable, enable
    from ._token_bytes import token_bytes
except ModuleNotFoundError as error:
    raise ImportError(
        f"cupydecode.hf needs {error.name}: install cupydecode's hf extra."
    ) from error

__all__ = ["decode", "disable", "enable", "token_bytes"]
