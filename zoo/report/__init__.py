"""Tables, figures and an HTML page on stored runs. Nothing here imports JAX.

`collect` reads a folder into `groups` of seeds. `tables`, `rows` and `comparisons` show those
groups, and `writing` puts them into files. `curves` has the figures of a single run.
"""
