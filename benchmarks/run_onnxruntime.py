"""Runs an ONNX model for onnx_export.py, in an interpreter that has onnxruntime.

Standard input is the pickled (path, values by column). Standard output is the pickled (last output, CPU
seconds).
"""

import pickle
import sys
import time

import numpy as np
import onnxruntime

if __name__ == "__main__":
    path, columns = pickle.load(sys.stdin.buffer)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    feeds = {
        item.name: np.array(columns[item.name], object if item.type == "tensor(string)" else float)[:, None]
        for item in session.get_inputs()
    }
    start = time.process_time()
    outputs = session.run(None, feeds)[-1]
    pickle.dump((outputs.tolist(), time.process_time() - start), sys.stdout.buffer)
