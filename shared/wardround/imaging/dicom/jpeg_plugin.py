"""A pydicom decoding plugin for lossless JPEG, 12-bit JPEG and JPEG-LS, on libjpeg-turbo and CharLS.

pydicom's own choices are GDCM, which aborts the process on some damaged files, and a library under the GPL.
"""

import imagecodecs
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

NAME = "wardround"
SYNTAXES = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1, *uid.JPEGLSTransferSyntaxes)


def is_available(syntax: str) -> bool:
    return syntax in SYNTAXES


def decode_frame(codestream: bytes, runner: DecodeRunner) -> bytearray:
    if runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        frame = imagecodecs.jpegls_decode(codestream)
    else:
        # The same space in and out leaves the samples as stored: pydicom converts them by the DICOM header.
        space = "RGB" if runner.samples_per_pixel == 3 else "GRAYSCALE"
        frame = imagecodecs.jpeg8_decode(codestream, colorspace=space, outcolorspace=space)
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * frame.itemsize)
    return bytearray(frame.tobytes())  # pydicom restores the sign in place.


def register() -> None:
    for syntax in SYNTAXES:
        get_decoder(syntax).add_plugin(NAME, (__name__, decode_frame.__name__))
