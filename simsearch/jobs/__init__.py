"""Tables read a block at a time, and work on those blocks that can run on any executor and be resumed."""
