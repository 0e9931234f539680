"""Limits on the preprocessor's work. A few lines of source can ask for more than any machine can do."""

from tilewright.core.errors import FileError

MAX_FILE_BYTES = 16 << 20
MAX_TOTAL_BYTES = 64 << 20
"""Of a file and all that it includes."""
MAX_INCLUDES = 20_000
MAX_REREAD_TOKENS = 1_000_000
"""In the second and later inclusions of headers."""
MAX_EXPANDED_TOKENS = 2_000_000
"""Tokens that macros produce in one variant of a file. A long token counts as several."""
MAX_EXPANDED_TOKENS_IN_ALL_FORMS = 5_000_000
"""The same for one declaration, summed over its forms. A form's first `FREE_TOKENS` are not counted."""
FREE_TOKENS = 2_000
MAX_NESTING = 64
"""Of conditionals, and of includes."""
MAX_BRANCHES = 2_000
"""Of one `#if`."""
MAX_CONDITION_TOKENS = 10_000
MAX_COMPARISONS = 2_000


class TooLarge(FileError):
    """Past one of these limits. The file is then not given to a compiler, which would fare no better."""
