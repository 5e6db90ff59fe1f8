"""What every long-running process shares: shutdown, worker threads and retry loops."""
