from textwrap import wrap

from onnxkiln.cli.output import Output
from onnxkiln_runtime import Provider, get_ep_devices


def devices(output: Output) -> None:
    """List the processors and GPUs that models can run on here."""
    found = [
        {
            "target": Provider(item.ep_name).target,
            "provider": item.ep_name,
            "device_id": item.device.device_id,
            "vendor": item.device.vendor,
            **item.device.metadata,
        }
        for item in get_ep_devices()
    ]
    lines = []
    for device in found:
        details = dict(device)
        lines.append(f"{details.pop('target')}:{details.pop('device_id')}  {details.pop('name')}")
        for key, value in details.items():
            lines += wrap(f"{key}: {value}", 100, initial_indent="  ", subsequent_indent="    ")
    output.result(found, lines)
