from simsearch.options import DEFAULT_MEMORY, byte_count

__all__ = ["DEFAULT_MEMORY", "byte_count"]
