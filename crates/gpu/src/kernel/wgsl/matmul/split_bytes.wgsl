// Rounds activations to 16-bit integers, as two signed bytes each for the packed dot products.

// What a group's greatest magnitude is scaled to. It is 127 · 256, so that the high byte cannot overflow.
const INTEGER_TOP = 32512.0;

// Rounds four numbers within ±INTEGER_TOP. x gets their high bytes, and y their low bytes.
fn split_into_bytes(x: vec4<f32>) -> vec2<u32> {
    // Adding 128, and taking it from the low byte again, makes both bytes signed.
    let shifted = fma(x, vec4(1.0 / 32767.0), vec4(128.0 / 32767.0));
    let even = pack2x16snorm(shifted.xz);
    let odd = pack2x16snorm(shifted.yw);
    let high_bytes = ((even >> 8u) & 0x00FF00FFu) | (odd & 0xFF00FF00u);
    let low_bytes = (even & 0x00FF00FFu) | ((odd & 0x00FF00FFu) << 8u);
    return vec2(high_bytes, low_bytes ^ 0x80808080u);
}
