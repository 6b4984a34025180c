"""Print the test accuracy of fastai on a directory that holds train/ and test/."""

import argparse

import torch
from fastai.vision.all import ImageDataLoaders, Resize, accuracy, set_seed, vision_learner

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory")
parser.add_argument("model", help="a name in timm")
parser.add_argument("--side", type=int, default=160)
parser.add_argument("--frozen-epochs", type=int, default=1)
parser.add_argument("--unfrozen-epochs", type=int, default=0)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--learning-rate", type=float, default=3e-3)
parser.add_argument("--resize", choices=("crop", "squish"), default="squish")
parser.add_argument("--train-norms", action="store_true", help="fastai's default, which needs a full backward pass")
parser.add_argument("--bfloat16", action="store_true")
arguments = parser.parse_args()

set_seed(0)
resize = Resize(arguments.side, arguments.resize)  # no other augmentation: flips change the label of a letter or a sign
data = ImageDataLoaders.from_folder(
    arguments.directory, "train", "test", item_tfms=resize, bs=arguments.batch_size, num_workers=0
)
learner = vision_learner(data, arguments.model, metrics=accuracy, train_bn=arguments.train_norms)
learner.model.to(memory_format=torch.channels_last)
test, data.valid = data.valid, data.valid.new(data.valid_ds.new_empty())  # scored once, not after every epoch
with learner.no_bar(), learner.no_logging(), torch.autocast("cpu", enabled=arguments.bfloat16, cache_enabled=False):
    if arguments.unfrozen_epochs:
        learner.fine_tune(arguments.unfrozen_epochs, arguments.learning_rate, freeze_epochs=arguments.frozen_epochs)
    else:
        learner.fit_one_cycle(arguments.frozen_epochs, arguments.learning_rate)
    print(learner.validate(dl=test)[1])
