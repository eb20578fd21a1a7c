"""Statistics of feature tensors and labels, independent of images, files and learners."""
