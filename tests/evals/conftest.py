from tests.models import as_a_command  # noqa: F401
