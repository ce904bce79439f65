# torch must load its own C++ library before MLX loads the system's, which may be older.
import torch  # noqa: F401
