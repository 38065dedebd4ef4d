"""Running methods, whatever the transport: `infer`, queues, batches and stepped runs."""
