from tests.support.commands import tmcy  # noqa: F401  (a fixture)
