"""Run transformers' ``generate`` on `Decoder` and `BeamSearch`."""

try:
    from ._decode import decode
    from ._enable import Info, disable, enable, info
    from ._grammar_processor import GrammarProcessor
    from ._token_bytes import token_bytes
except ModuleNotFoundError as error:
    if error.name is None:  # transformers is installed, but could not load a part of itself.
        raise
    raise ImportError(
        f"cupydecode.hf needs {error.name}: install cupydecode's hf extra."
    ) from error

__all__ = ["GrammarProcessor", "Info", "decode", "disable", "enable", "info", "token_bytes"]
