"""A log in Kafka or NATS JetStream that orders the updates of several servers."""
