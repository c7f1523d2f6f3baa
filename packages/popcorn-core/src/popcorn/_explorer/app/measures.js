// The quantities that results are compared by. Each key is a property of a timed result.

import * as format from "format";

export const MEASURES = {
  cost: {title: "Time", text: format.duration, about: "What dispatch ranks by: √(device² + host²)."},
  device: {title: "Device time", text: format.duration, about: "Forward and backward, without the host's time."},
  forward: {title: "Forward time", text: format.duration, about: "The device's time for the forward pass."},
  backward: {title: "Backward time", text: format.duration, about: "The device's time for the backward pass."},
  host: {title: "Host time", text: format.duration, about: "The time that it takes to issue the call."},
  memory: {title: "Peak memory", text: format.bytes, about: "The most that the call holds beyond its inputs."},
  bandwidth: {title: "Bandwidth", text: format.bandwidth, about: "The least bytes that must move, over device time."},
  flops: {title: "Compute", text: format.flops, about: "The op's matrix FLOPs, over device time."},
  share: {title: "Share of the limit", text: format.percent, about: "The roofline's time over device time."},
};

/** Those for which less is better. */
export const RANKINGS = ["cost", "device", "forward", "backward", "host", "memory"];
