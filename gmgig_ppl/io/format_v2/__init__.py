"""Format version 2: an explicit schema of statistical quantities.

Every key is a literal in this package, so renaming a class or a field does not change the format.
A new key needs a default for the files that lack it. Factorizations are rebuilt after loading.
"""

from gmgig_ppl.io.format_v2.result import read_result, write_result

__all__ = ["read_result", "write_result"]
