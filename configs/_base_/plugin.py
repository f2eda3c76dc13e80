# The import and the runner that every shipped config uses.
custom_imports = dict(imports=["mmveca"])
runner_type = "VECARunner"  # gives the toolboxes' scripts mmveca's checks and exact resuming
