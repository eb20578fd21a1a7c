"""Published baselines, each one file on the public interface of `EmbeddingLearner`."""
