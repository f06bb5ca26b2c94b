"""How large one row may be, and what becomes of a file that cannot be read to its end."""

MAX_ROW_BYTES = 64 * 2**20
MAX_ROW_VALUES = 1_000_000
MAX_NESTING = 64
UNREADABLE = "unreadable_file"
"""The kind of problem after which the rest of a file is lost, so that it can never be skipped."""

TOO_LARGE = f"the row is above the limit of {MAX_ROW_BYTES >> 20} MB; keep media in files and name them by path"
TOO_MANY = f"the row holds more than {MAX_ROW_VALUES:,} values; keep media in files and name them by path"
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep; flatten it"
