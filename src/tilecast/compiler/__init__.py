"""The pipeline that calls the stages in order, with its options, dumps, progress and cache of whole models."""
