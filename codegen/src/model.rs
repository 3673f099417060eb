//! A service, reduced to what the stubs need.

use syn::{Attribute, Generics, Ident, ItemTrait, Type};

pub struct Service {
    /// Without our own attributes.
    pub item: ItemTrait,
    pub wire_name: String,
    pub methods: Vec<Method>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Codec {
    Bincode,
    Msgpack,
}

pub struct Method {
    pub name: Ident,
    pub wire_name: String,
    pub codec: Codec,
    pub is_idempotent: bool,
    /// `#[cfg]`, which goes on all that is made for the method.
    pub conditions: Vec<Attribute>,
    /// Doc comments and the like, which carry over to the client.
    pub notes: Vec<Attribute>,
    pub is_async: bool,
    pub is_one_way: bool,
    pub runs_to_completion: bool,
    /// Lifetimes only.
    pub generics: Generics,
    pub parameters: Vec<Parameter>,
    pub output: Output,
    pub fallibility: Fallibility,
}

/// Where a `#[fallible]` method has a `Result` whose `Err` fails the call. Its [`Output`] is without those.
pub struct Fallibility {
    /// Around all that it returns.
    pub result: bool,
    /// Around each item of its stream.
    pub items: bool,
}

pub enum Parameter {
    /// One that the client passes.
    Argument(Box<Argument>),
    Context,
    /// With the type of the items.
    Incoming(Box<Type>),
    Reply,
}

pub struct Argument {
    pub name: Ident,
    pub wire_name: String,
    pub ty: Type,
}

pub enum Output {
    Returned(Type),
    /// Through a `Reply`.
    Deferred(Type),
    /// With the type of the items.
    Stream(Type),
}

impl Method {
    pub fn arguments(&self) -> impl Iterator<Item = &Argument> {
        self.parameters.iter().filter_map(|parameter| match parameter {
            Parameter::Argument(argument) => Some(&**argument),
            _ => None,
        })
    }

    /// The type of the items that it takes.
    pub fn incoming(&self) -> Option<&Type> {
        self.parameters.iter().find_map(|parameter| match parameter {
            Parameter::Incoming(item) => Some(&**item),
            _ => None,
        })
    }

    pub fn is_stream(&self) -> bool {
        self.incoming().is_some() || matches!(self.output, Output::Stream(_))
    }
}

impl Output {
    /// The type of what the server sends.
    pub fn ty(&self) -> &Type {
        let (Output::Returned(ty) | Output::Deferred(ty) | Output::Stream(ty)) = self;
        ty
    }
}
