"""The files that `opdock new-backend` writes, with `my_backend` in place of the name."""
