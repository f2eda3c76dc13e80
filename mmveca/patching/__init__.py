"""`patch_attention`: gathered attention inside other libraries' ViTs, on torch alone."""
