"""What `distembed doctor` checks and `distembed bench` times. Needs only the run-time dependencies."""
