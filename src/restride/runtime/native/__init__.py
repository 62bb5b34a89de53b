"""Whole calls on arrays and tensors, in native code: Python takes longer to read two shapes than to copy.

Native code refuses nothing. For a call that is unusual or wrong it gives None, with nothing written, and the Python
engine then does it or says why not. Start reading at `run_parts.py`.
"""
