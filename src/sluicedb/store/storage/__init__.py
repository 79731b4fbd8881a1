"""A collection's files, and the commits that change them. docs/collection-format.md has the layout on disk.

A collection is a log-structured store. Immutable segments hold most rows. The `catalogue`, an SQLite database, holds a
manifest of the segments and a log of the small writes made since; `commits` encodes both.

Every call goes through a `handle`. To read, it asks the `reader` for the latest `version`, whose `parts` are the
segments and the rows of the log. To write, it takes the `folder`'s `writer_lock`, describes the write as one of
`changes`, and has the `writer` commit that. `segments` writes new segments, and says which to merge afterwards.
`layouts` works out what a new manifest lists, and a `transaction` collects several writes for one commit.

An update rewrites no row. It adds `layers` to the parts, which the `log` holds until they are written to files.
"""
