"""Translation of other libraries' loading errors into messages that name the cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from urllib.error import URLError


class WeightsError(OSError):
    """A backbone's weights could not be downloaded or read."""


@contextmanager
def wrap_loading_errors(name: str, path: str | None = None) -> Iterator[None]:
    """Raise `WeightsError` for any failure to load backbone `name`, from `path` if it is known."""
    try:
        yield
    except Exception as error:  # The hub, its HTTP client, timm and open_clip share no base class.
        if _is_network_error(error):
            offline_advice = (
                "the repository's files to this machine and pass their directory"
                if "/" in name
                else "the model's .safetensors file to this machine and use "
                f"Backbone({name!r}, weights=FILE)"
            )
            raise WeightsError(
                f"could not download the weights of {name}: {error}\n"
                "They come from huggingface.co on first use, so check the connection, any proxy "
                f"and HF_HUB_OFFLINE. Without a connection, copy {offline_advice}."
            ) from error
        location = f" from {path}" if path else ""
        raise WeightsError(
            f"could not load the weights of {name}{location}: {type(error).__name__}: {error}"
        ) from error


def _is_network_error(error: BaseException | None) -> bool:
    """Search the exception chain, as open_clip raises `RuntimeError` for every failure."""
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    network_errors = (
        ConnectionError,
        TimeoutError,
        URLError,
        HfHubHTTPError,
        LocalEntryNotFoundError,  # The hub is unreachable, and the file is not in its cache.
    )
    while error is not None:
        if isinstance(error, network_errors) or type(error).__module__.startswith("httpx"):
            return True
        error = error.__cause__ or error.__context__
    return False
