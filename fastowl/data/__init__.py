"""Input data: readers, sample collections, image decoding and transforms."""
