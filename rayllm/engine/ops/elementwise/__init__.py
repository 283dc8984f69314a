"""Operations on one row at a time."""
