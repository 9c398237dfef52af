"""One frame as a viewer shows it: palette or window table, then one inversion."""

import numpy as np
from PIL import Image
from pydicom.dataset import Dataset
from pydicom.pixels import apply_color_lut

from wardround.imaging.dicom.frames import Frame
from wardround.imaging.dicom.instances import numbers
from wardround.imaging.dicom.pixels import INVERSION_NOTE, is_grey, is_inverted, padding, rescale, stored_frames
from wardround.imaging.scans import fill_missing, sensor_white, to_bytes


def display(frame: Frame, window_hu: tuple[float, float] | None) -> tuple[Image.Image, list[str]]:
    """The picture in 8 bits, and notes on how it was made."""
    instance, stored = frame.instance, dict(stored_frames([frame]))[frame]
    if not is_grey(instance):
        return Image.fromarray(_colour(instance.header, stored)), []
    grey, note = _grey(frame, stored, window_hu)
    if is_inverted(instance):
        return Image.fromarray(255 - grey), [note, INVERSION_NOTE]
    return Image.fromarray(grey), [note]


def _colour(header: Dataset, stored: np.ndarray) -> np.ndarray:
    if stored.ndim == 3:
        white = 2**header.BitsStored - 1
        return to_bytes(stored, 0, sensor_white(stored.max()) if header.BitsStored == 16 else white)
    colours = apply_color_lut(stored, header)[..., :3]
    # Some tables of 16 bits hold values of 8.
    return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)


def _grey(frame: Frame, stored: np.ndarray, window_hu: tuple[float, float] | None) -> tuple[np.ndarray, str]:
    header, voi = frame.instance.header, frame.instance.frame_attributes(frame.index, "FrameVOILUTSequence")
    grey = rescale(frame, stored).astype(np.float32)
    fill_missing(grey)
    if window_hu:
        return to_bytes(grey, *window_hu), "Applied the study's window."
    if voi.get("VOILUTSequence") and "LUTData" in voi.VOILUTSequence[0]:
        is_little_endian = header.file_meta.TransferSyntaxUID.is_little_endian
        return _through_table(grey, voi.VOILUTSequence[0], is_little_endian), "Applied its window table."
    centres, widths = numbers(voi, "WindowCenter"), numbers(voi, "WindowWidth")
    if centres and widths and widths[0] > 0:
        centre, width = centres[0], widths[0]
        note = f"Applied its window (centre {centre:g}, width {width:g})."
        return _through_window(grey, centre, width, voi.get("VOILUTFunction")), note
    if stored.dtype == np.uint8 and header.BitsStored == 8:
        return stored, "It has no window; kept its 8 bits."
    is_padding = padding(frame.instance, stored)
    seen = grey if is_padding is None or is_padding.all() else grey[~is_padding]
    return to_bytes(grey, seen.min(), seen.max()), "It has no window; showed its whole range."


def _through_window(grey: np.ndarray, centre: float, width: float, function: str | None) -> np.ndarray:
    """PS3.3 C.11.2.1.2 and C.11.2.1.3."""
    if function == "SIGMOID":
        return to_bytes(np.tanh(2 * (grey - centre) / width), -1, 1)
    is_exact = function == "LINEAR_EXACT" or width <= 1
    return to_bytes(grey, centre - width / 2, centre + width / 2 - (0 if is_exact else 1))


def _through_table(grey: np.ndarray, item: Dataset, is_little_endian: bool) -> np.ndarray:
    count, first, _ = item.LUTDescriptor
    table = item.LUTData
    if isinstance(table, bytes):
        table = np.frombuffer(table, "u1" if len(table) == count else "<u2" if is_little_endian else ">u2")
    # The stated depth is often 16 where the entries have 12 bits.
    table = to_bytes(np.asarray(table), 0, 2 ** int(np.max(table)).bit_length() - 1)
    return table[np.rint(grey - first).clip(0, len(table) - 1).astype(np.int32)]
