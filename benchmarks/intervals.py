"""Simulate grouped predictions, and measure interval coverage and the false positive rates of the tests."""

import argparse
from itertools import product

import numpy as np

from ensemble.evaluation.metrics import compute_interval, run_mcnemar_test

GROUP_COUNTS = (5, 10, 30, 100, 500)
CORRELATIONS = (0, 0.1, 0.5, 1)
ACCURACIES = (0.6, 0.9, 0.97, 0.995)
SIZE_SIGMAS = (0, 1)  # of the log-normal group sizes, whose median is 8


def sample_correct(rng, group_ids, accuracy, correlation):
    """Sample each group's accuracy from the beta distribution that has this mean and intra-group correlation."""
    group_count = group_ids[-1] + 1
    if correlation == 1:
        return (rng.random(group_count) < accuracy)[group_ids]
    concentration = 1 / max(correlation, 1e-9) - 1
    accuracies = rng.beta(accuracy * concentration, (1 - accuracy) * concentration, group_count)
    return rng.random(len(group_ids)) < accuracies[group_ids]


def simulate_trial(rng, group_count, correlation, accuracy, size_sigma):
    """Return coverage, false positive, false gap and width, first by group and then by image."""
    group_ids = np.repeat(
        np.arange(group_count), rng.lognormal(np.log(8), size_sigma, group_count).round().clip(1).astype(int)
    )
    first, second = (sample_correct(rng, group_ids, accuracy, correlation) for _ in range(2))
    results = []
    for ids in (group_ids, None):
        (low, high), (other_low, other_high) = compute_interval(first, ids), compute_interval(second, ids)
        is_significant = run_mcnemar_test(first, second, ids).is_significant
        results.append([low <= accuracy <= high, is_significant, low > other_high or other_low > high, high - low])
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500, help="per combination of parameters")
    trial_count, rng = parser.parse_args().trials, np.random.default_rng(0)
    print("| Groups | Mean coverage | Lowest | By image | False positives | By image | False gaps | Width ratio |")
    for group_count in GROUP_COUNTS:
        cases = list(product(CORRELATIONS, ACCURACIES, SIZE_SIGMAS))
        means = np.array(
            [np.mean([simulate_trial(rng, group_count, *case) for _ in range(trial_count)], axis=0) for case in cases]
        )
        coverage, false_positives, false_gaps, widths = means.T
        rates = coverage[0].mean(), *coverage.min(axis=1), *false_positives.max(axis=1), false_gaps[0].max()
        width_ratio = np.median((widths[0] / widths[1])[[case[0] == 0 for case in cases]])
        print(f"| {group_count} | {' | '.join(f'{rate:.1%}' for rate in rates)} | {width_ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()
