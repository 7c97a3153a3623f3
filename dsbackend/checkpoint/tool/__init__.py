"""What `dsbackend checkpoint` does. None of it needs a GPU, model code or a process group."""
