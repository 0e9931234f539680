from helpers.torch_fixtures import maybe_compiled, place, torch  # noqa: F401
