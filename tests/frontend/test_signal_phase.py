import numpy as np
import onnx.parser

import onnxkiln


def test_an_exported_atan2_gives_a_real_negative_bin_the_phase_plus_pi():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 17]>
        angle (float[n, 20, 1] x) => (float[n, 11] phase) <
            int64 first = {0}, int64 second = {1}, float zero = {0}, float pi = {3.14159265}
        > {
            spectrum = DFT<onesided = 1>(x)
            real = Gather<axis = 2>(spectrum, first)
            imaginary = Gather<axis = 2>(spectrum, second)
            ratio = Div(imaginary, real)
            slope = Atan(ratio)
            above = Greater(imaginary, zero)
            left = Less(real, zero)
            higher = Add(slope, pi)
            lower = Sub(slope, pi)
            turned = Where(above, higher, lower)
            phase = Where(left, turned, slope)
        }""")
    x = np.random.default_rng(0).standard_normal((40, 20, 1), np.float32)
    expected = np.angle(np.fft.rfft(x[..., 0].astype(np.float64)) + 0j)
    assert (expected[:, [0, -1]] == np.pi).any(axis=0).all()
    (phase,) = onnxkiln.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(phase, expected, atol=1e-4)
