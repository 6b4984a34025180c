"""Seconds for one step of one member under torchensemble. Arguments: DATA.npz STEPS N_JOBS"""

import sys
import time

from torch.utils.data import DataLoader
from torch_model import Classic, load_batches
from torchensemble import VotingClassifier

steps = int(sys.argv[2])
for count in (2, steps):  # the first starts the worker processes
    ensemble = VotingClassifier(estimator=Classic, n_estimators=5, cuda=False, n_jobs=int(sys.argv[3]))
    ensemble.set_optimizer("Adam", lr=0.001, fused=True)
    loader = DataLoader([(images.clone(), labels.clone()) for images, labels in load_batches(sys.argv[1], count)], None)
    start_time = time.perf_counter()
    ensemble.fit(loader, epochs=1, save_model=False)
print((time.perf_counter() - start_time) / (5 * steps))
