"""What is done to a task on any layout: precision, compiling, buffers, and which parameters are trained."""
