// Ends a compute pass by adding its step's serial number to the sum. See `receipts.rs`.

struct Receipts {
    sum: u32,
    serial: u32,
}

@group(0) @binding(0) var<storage, read_write> receipts: Receipts;

@compute @workgroup_size(1)
fn main_kernel() {
    receipts.sum += receipts.serial;
}
