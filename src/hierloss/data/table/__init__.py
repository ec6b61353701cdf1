"""The tabular data source, ``data=table``.

- Reading: ``files``, ``delimited``, ``workbook`` and ``cells`` parse files; ``columns`` gives typed access.
- Time: ``timestamps`` finds each row's timestamp, ``arrange`` assigns rows to clips and frames, and
  ``regularity`` and ``monthly_schedule`` detect duplicate and missing rows.
- Labels: ``joins`` attaches labels from the same or another table.
- Features: ``feature_selection``, ``leaks`` and ``context_leaks`` select the model's inputs, and ``features``
  and ``context`` encode them.
- ``source`` and ``encoder`` implement the two interfaces with these steps, and ``data`` parses the options.
"""

from hierloss.data.table.data import TableData

__all__ = ["TableData"]
