"""From a problem to launches: programs, each with the sizes and strides that it runs on.

Every op that is bound by memory comes down to these, so each compiled back end needs only a few kernel skeletons.
Each file lowers one family of ops, and lists them in its `LOWERINGS`.
"""
