//! Writes protocol buffers, in as much of the wire format as a Core ML model needs.

/// The low three bits of a field's key say how its value is written.
const WIRE_VARINT: usize = 0;
const WIRE_LENGTH_DELIMITED: usize = 2;

/// An encoded message. Each method appends a field with the number that it is given.
#[derive(Default)]
pub struct Message(Vec<u8>);

impl Message {
    /// A message that begins with a [`field`](Self::field).
    pub fn of(number: usize, value: impl AsRef<[u8]>) -> Self {
        Self::default().field(number, value)
    }

    /// Appends a string, bytes, or a message.
    pub fn field(mut self, number: usize, value: impl AsRef<[u8]>) -> Self {
        let bytes = value.as_ref();
        self.push_varint((number << 3) | WIRE_LENGTH_DELIMITED);
        self.push_varint(bytes.len());
        self.0.extend(bytes);
        self
    }

    /// Appends an integer, or the value of an enum.
    pub fn integer(mut self, number: usize, value: usize) -> Self {
        self.push_varint((number << 3) | WIRE_VARINT);
        self.push_varint(value);
        self
    }

    /// Appends a packed list of integers.
    pub fn integers(self, number: usize, values: &[usize]) -> Self {
        let mut packed = Self::default();
        for &value in values {
            packed.push_varint(value);
        }
        self.field(number, packed)
    }

    /// Appends an entry of a map with string keys. MIL's `NamedValueType` has the same form.
    pub fn entry(self, number: usize, key: &str, value: Message) -> Self {
        const KEY: usize = 1;
        const VALUE: usize = 2;
        self.field(number, Self::of(KEY, key).field(VALUE, value))
    }

    /// Writes seven bits a byte, from the lowest. The top bit says that more follow.
    fn push_varint(&mut self, mut value: usize) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
