"""The tool that takes a nested model and returns another."""

from typing import Literal

from pydantic import BaseModel, Field


class Address(BaseModel):
    street: str
    city: str
    country: str = Field(min_length=2, max_length=2)


class Customer(BaseModel):
    name: str
    address: Address
    note: str | None = None


class Item(BaseModel):
    sku: str
    quantity: int = Field(gt=0)
    cents: int
    tags: list[str] = []


class Order(BaseModel):
    reference: str
    shipping: Literal["standard", "express"]
    customer: Customer
    items: list[Item]


class Receipt(BaseModel):
    order: Order
    total_cents: int


async def place_order(order: Order) -> Receipt:
    """Add an order up."""
    return Receipt(order=order, total_cents=sum(item.quantity * item.cents for item in order.items))
