"""From inputs to outputs: batching, streaming, shards and executors."""
