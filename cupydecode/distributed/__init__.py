"""`sample` and `score` over a vocabulary that is split among the ranks of torch.distributed."""

try:
    from ._group import own_rows
    from ._sample import sample
    from ._score import score
except ModuleNotFoundError as error:
    raise ImportError(f"cupydecode.distributed needs {error.name}.") from error

__all__ = ["own_rows", "sample", "score"]
