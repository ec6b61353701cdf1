# The options that audio and video share.
path: ??? # a directory, which is searched recursively
events: null # a table of filename, onset, offset and event_label, in seconds

# Parsing options for the label tables; null detects them:
separator: null
decimal: null
encoding: null
