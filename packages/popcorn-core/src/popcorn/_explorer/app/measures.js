// The quantities that results are compared by. Each key is a property of a timed result.

import * as format from "format";

export const MEASURES = {
  device: {title: "Device time", text: format.duration, about: "The whole call, with its backward pass in training."},
  forward: {title: "Forward time", text: format.duration, about: "The device's time for the forward pass."},
  backward: {title: "Backward time", text: format.duration, about: "The device's time for the backward pass."},
  cost: {title: "Time with host", text: format.duration, about: "What dispatch ranks by: √(device² + host²)."},
  host: {title: "Host time", text: format.duration, about: "The time that it takes to issue the call."},
  memory: {title: "Peak memory", text: format.bytes, about: "The most that the call holds beyond its inputs."},
  bandwidth: {title: "Bandwidth", text: format.bandwidth, about: "The least bytes that must move, over device time."},
  flops: {title: "Compute", text: format.flops, about: "The op's matrix FLOPs, over device time."},
  share: {title: "Share of the limit", text: format.percent, about: "The roofline's time over device time."},
};

/** Those for which less is better. */
export const RANKINGS = ["device", "forward", "backward", "cost", "host", "memory"];
/** Those that depend on the machine's CPU and on its load, so that nothing is ranked by them unasked. */
export const WITH_HOST = ["cost", "host"];
