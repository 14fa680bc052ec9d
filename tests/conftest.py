import torch

torch.set_num_threads(1)  # The tests run in two processes.
