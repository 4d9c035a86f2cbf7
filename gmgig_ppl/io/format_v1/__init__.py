"""The frozen reader of format version 1, which release 0.1.0 wrote.

It converts a version 1 header to a version 2 document. It imports nothing from the rest of the
package but the `Document` type, so that no refactoring can change what an old file means. The
string literals here are the class and field names of that release.
"""

from gmgig_ppl.io.format_v1.migration import migrate

__all__ = ["migrate"]
