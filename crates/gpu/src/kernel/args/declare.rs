//! The macros that declare a struct or an enum for both the host and the kernels, and the rules that lay a struct out.
//!
//! | Rust | CUDA | WGSL |
//! | --- | --- | --- |
//! | `u32`, `usize`, `bool`, an enum | `u32` | `u32` |
//! | `f32` | `float` | `f32` |
//! | [`Address`], `u64` | `u64`, or the pointer type after `as` | `Address`, which is `vec2<u32>` |
//!
//! CUDA lays a struct out as C does. In WGSL the arguments are a uniform, in which a nested struct and each item of an
//! array must start at a multiple of 16 bytes. What is smaller than that is therefore flattened: `activation.kind`
//! becomes `activation_kind`, and `matrices[1]` becomes `matrices_1`.

pub use crate::kernel::target::Language;

/// The size to which every kernel's arguments are padded. The CUDA driver copies the whole struct, and WGSL binds a
/// window of this size.
pub const ARGS_BYTES: usize = 1024;

/// The alignment of a struct within a WGSL uniform.
const UNIFORM_ALIGNMENT: usize = 16;

/// A place in a device's memory, or 0 for none.
pub type Address = u64;

/// A struct as the kernels see it.
#[derive(Debug)]
pub struct Declaration {
    pub name: &'static str,
    pub fields: &'static [Field],
}

#[derive(Debug)]
pub struct Field {
    pub name: &'static str,
    pub ty: Type,
    /// The CUDA type of an address, or of each address of an array, if it is a pointer.
    pub cuda_pointer: Option<&'static str>,
    /// The one language that has this field, if the other does not.
    pub only: Option<Language>,
}

#[derive(Clone, Copy, Debug)]
pub enum Type {
    U32,
    F32,
    U64,
    Struct(&'static Declaration),
    Array {
        item: &'static Type,
        len: usize,
        /// The constant that gives the length in WGSL, where a kernel may declare only the first items.
        wgsl_len: Option<&'static str>,
    },
}

/// A member of a struct in one language, after any flattening.
#[derive(Debug)]
pub struct Member {
    pub name: String,
    /// In bytes, from the start of the struct.
    pub offset: usize,
    pub ty: Type,
    pub cuda_pointer: Option<&'static str>,
}

impl Type {
    pub const fn size(self, language: Language) -> usize {
        match self {
            Type::U32 | Type::F32 => 4,
            Type::U64 => 8,
            Type::Struct(declaration) => declaration.end(language).next_multiple_of(self.alignment(language)),
            Type::Array { item, len, .. } => len * item.size(language),
        }
    }

    const fn alignment(self, language: Language) -> usize {
        match self {
            Type::U32 | Type::F32 | Type::U64 => self.size(language),
            Type::Struct(_) if matches!(language, Language::Wgsl) && !self.is_flattened(language) => UNIFORM_ALIGNMENT,
            Type::Struct(declaration) => declaration.greatest_alignment(language),
            Type::Array { item, .. } => item.alignment(language),
        }
    }

    /// Whether its fields or items become members of the struct that contains it.
    pub(super) const fn is_flattened(self, language: Language) -> bool {
        matches!(language, Language::Wgsl)
            && match self {
                Type::U32 | Type::F32 | Type::U64 => false,
                Type::Struct(declaration) => declaration.end(language) < UNIFORM_ALIGNMENT,
                Type::Array { item, .. } => item.size(language) < UNIFORM_ALIGNMENT,
            }
    }
}

impl Field {
    /// Finds the field's offset after fields that end at `end`, and moves `end` past it. Gives `None` if the language
    /// does not have the field.
    const fn place(&self, end: &mut usize, language: Language) -> Option<usize> {
        if !self.exists_in(language) {
            return None;
        }
        let offset = end.next_multiple_of(self.ty.alignment(language));
        *end = offset + self.ty.size(language);
        Some(offset)
    }

    const fn exists_in(&self, language: Language) -> bool {
        match self.only {
            Some(only) => only as usize == language as usize,
            None => true,
        }
    }
}

impl Declaration {
    /// Its members as the language declares them, with the offsets at which the host writes them.
    pub fn members(&self, language: Language) -> Vec<Member> {
        let mut members = Vec::new();
        let mut end = 0;
        for field in self.fields {
            if let Some(offset) = field.place(&mut end, language) {
                let member = Member { name: field.name.into(), offset, ty: field.ty, cuda_pointer: field.cuda_pointer };
                flatten(member, language, &mut members);
            }
        }
        members
    }

    /// The offset of each of its `FIELDS` fields that the language has. A step writes a record for each token, so these
    /// are worked out at compile time, where there are no iterators.
    pub(super) const fn offsets<const FIELDS: usize>(&self, language: Language) -> [Option<usize>; FIELDS] {
        let mut offsets = [None; FIELDS];
        let mut end = 0;
        let mut index = 0;
        while index < FIELDS {
            offsets[index] = self.fields[index].place(&mut end, language);
            index += 1;
        }
        offsets
    }

    /// The offset after its last field.
    const fn end(&self, language: Language) -> usize {
        let mut end = 0;
        let mut fields = self.fields;
        while let [field, rest @ ..] = fields {
            field.place(&mut end, language);
            fields = rest;
        }
        end
    }

    const fn greatest_alignment(&self, language: Language) -> usize {
        let mut greatest = 1;
        let mut fields = self.fields;
        while let [field, rest @ ..] = fields {
            if field.exists_in(language) && field.ty.alignment(language) > greatest {
                greatest = field.ty.alignment(language);
            }
            fields = rest;
        }
        greatest
    }
}

/// Appends a member, or else the members that it is flattened into.
fn flatten(member: Member, language: Language, members: &mut Vec<Member>) {
    match member.ty {
        Type::Struct(declaration) if member.ty.is_flattened(language) => {
            for inner in declaration.members(language) {
                let name = format!("{}_{}", member.name, inner.name);
                members.push(Member { name, offset: member.offset + inner.offset, ..inner });
            }
        }
        Type::Array { item, len, .. } if member.ty.is_flattened(language) => {
            for index in 0..len {
                let name = format!("{}_{index}", member.name);
                let offset = member.offset + index * item.size(language);
                flatten(Member { name, offset, ty: *item, ..member }, language, members);
            }
        }
        _ => members.push(member),
    }
}

/// What can be a field of a struct that the kernels read.
pub trait DeviceType {
    const TYPE: Type;

    /// Writes it at the start of `bytes`, and leaves any padding as it is.
    fn write(&self, bytes: &mut [u8], language: Language);
}

/// A struct that was declared with `device_struct!`.
pub trait DeviceStruct: DeviceType {
    const DECLARATION: &'static Declaration;

    /// The bytes with which to launch a kernel that takes this struct.
    fn to_bytes(&self, language: Language) -> Vec<u8> {
        let mut bytes = vec![0; ARGS_BYTES];
        self.write(&mut bytes, language);
        bytes
    }
}

impl DeviceType for u32 {
    const TYPE: Type = Type::U32;

    fn write(&self, bytes: &mut [u8], _: Language) {
        bytes[..4].copy_from_slice(&self.to_le_bytes());
    }
}

impl DeviceType for f32 {
    const TYPE: Type = Type::F32;

    fn write(&self, bytes: &mut [u8], language: Language) {
        self.to_bits().write(bytes, language);
    }
}

impl DeviceType for u64 {
    const TYPE: Type = Type::U64;

    fn write(&self, bytes: &mut [u8], _: Language) {
        bytes[..8].copy_from_slice(&self.to_le_bytes());
    }
}

/// A count that is too large becomes `u32::MAX`, so `usize::MAX` can stand for "no limit".
impl DeviceType for usize {
    const TYPE: Type = Type::U32;

    fn write(&self, bytes: &mut [u8], language: Language) {
        u32::try_from(*self).unwrap_or(u32::MAX).write(bytes, language);
    }
}

impl DeviceType for bool {
    const TYPE: Type = Type::U32;

    fn write(&self, bytes: &mut [u8], language: Language) {
        u32::from(*self).write(bytes, language);
    }
}

impl<T: DeviceType, const LEN: usize> DeviceType for [T; LEN] {
    const TYPE: Type = Type::Array { item: &T::TYPE, len: LEN, wgsl_len: None };

    fn write(&self, bytes: &mut [u8], language: Language) {
        for (item, bytes) in self.iter().zip(bytes.chunks_mut(T::TYPE.size(language))) {
            item.write(bytes, language);
        }
    }
}

/// Declares structs for both the host and the kernels.
///
/// The string after a struct's name is its name in the kernels. A field that ends in `as "const float*"` has that type
/// in CUDA, and one that ends in `where Cuda` or `where Wgsl` exists only in that language.
macro_rules! device_struct {
    ($(
        $(#[$attribute:meta])*
        pub struct $name:ident as $device_name:literal {
            $($(#[$field_attribute:meta])* $field:ident: $type:ty $(as $pointer:literal)? $(where $only:ident)?,)*
        }
    )*) => {$(
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $name {
            $($(#[$field_attribute])* pub $field: $type,)*
        }

        const _: () = {
            use $crate::kernel::args::declare::{
                Declaration, DeviceStruct, DeviceType, Field, Language, Type, device_struct,
            };

            impl DeviceStruct for $name {
                const DECLARATION: &'static Declaration = &Declaration {
                    name: $device_name,
                    fields: &[$(Field {
                        name: stringify!($field),
                        ty: <$type>::TYPE,
                        cuda_pointer: device_struct!(@option $($pointer)?),
                        only: device_struct!(@option $(Language::$only)?),
                    }),*],
                };
            }

            impl DeviceType for $name {
                const TYPE: Type = Type::Struct(Self::DECLARATION);

                fn write(&self, bytes: &mut [u8], language: Language) {
                    const FIELDS: usize = <$name>::DECLARATION.fields.len();
                    let mut offsets = match language {
                        Language::Cuda => const { Self::DECLARATION.offsets::<FIELDS>(Language::Cuda) }.into_iter(),
                        Language::Wgsl => const { Self::DECLARATION.offsets::<FIELDS>(Language::Wgsl) }.into_iter(),
                    };
                    $(if let Some(offset) = offsets.next().flatten() {
                        self.$field.write(&mut bytes[offset..], language);
                    })*
                }
            }
        };
    )*};
    (@option) => { None };
    (@option $value:expr) => { Some($value) };
}
pub(super) use device_struct;

/// Declares enums that the kernels see as a `u32`. The variants count from 0, and the first is the default. The string
/// after each is the name of its constant in the kernels.
macro_rules! device_enum {
    ($(
        $(#[$attribute:meta])*
        pub enum $name:ident {
            $($(#[$variant_attribute:meta])* $variant:ident as $constant:literal,)*
        }
    )*) => {$(
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub enum $name {
            #[default]
            $($(#[$variant_attribute])* $variant,)*
        }

        const _: () = {
            use $crate::kernel::args::declare::{DeviceType, Language, Type};

            impl $name {
                /// The names of the variants in the kernels, in order.
                pub(super) const CONSTANTS: &[&str] = &[$($constant),*];
            }

            impl DeviceType for $name {
                const TYPE: Type = Type::U32;

                fn write(&self, bytes: &mut [u8], language: Language) {
                    (*self as u32).write(bytes, language);
                }
            }
        };
    )*};
}
pub(super) use device_enum;
