"""HDF5 files and zarr stores as sources and destinations.

Their libraries read and write the metadata. Chunks with usual codecs are coded on the writer's threads, since h5py
holds one lock and zarr has one event loop. Any others go through the library.
"""
